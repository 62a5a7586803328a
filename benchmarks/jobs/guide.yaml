version: v1
workloads:
  - name: chat
    memory: 36GiB
    park-after: 20s
    command: [transformers, serve, models/chat, --port, "{port}"]
    port: 8001
    ready: /health
  - name: code
    memory: 36GiB
    park-after: 20s
    command: [transformers, serve, models/code, --port, "{port}"]
    port: 8002
    ready: /health
  - name: rank
    memory: 8GiB
    lend: true
    command: [python3, rank.py, "{port}"]
    port: 8003
  - name: train
    memory: 16GiB
    background: true
    command: [python3, train.py]
