"""What the commands do on a KFP server, through the kfp client."""
