# One H100, as in a cloud machine.
version: v1
name: h100
cupti: true
gpus:
  - {model: h100}
topology: |2
       GPU0  CPU Affinity     NUMA Affinity
  GPU0 X     0-15             0
