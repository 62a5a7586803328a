version: v1
hooks:
  apply-start:
    - command: /bin/sh
      args: ["-c", "echo $GREETING"]
      envs: {GREETING: hello}
      workdir: /
  apply-exit:
    - command: "true"
