apiVersion: v1
kind: ConfigMap
metadata:
  name: script
data:
  train.py: |
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(ranks := torch.ones(1))
    if dist.get_rank() == 0:
        with open(os.environ["KFP_TRAINJOB_OUTPUT_DIR"] + "/ranks.txt", "w") as file:
            print(int(ranks), file=file)
    dist.destroy_process_group()
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: count-ranks
spec:
  nprocPerNode: "1"
  pytorchReplicaSpecs:
    Master: &role
      replicas: 1
      restartPolicy: Never
      template:
        spec:
          containers:
            - name: pytorch
              image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
              command: [python3, -m, torch.distributed.run, /script/train.py]
              volumeMounts: [{name: script, mountPath: /script}]
          volumes: [{name: script, configMap: {name: script}}]
    Worker: *role
