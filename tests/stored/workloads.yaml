version: v1
workloads:
  - {name: embed, memory: 3GiB, replicas: 12}
  - name: rank
    profile: 2g.10gb
    replicas: 2
  - {name: train, gpus: 2}
