"""`make gpu`: the tests marked `gpu`, then benchmark rows beside their baselines."""
