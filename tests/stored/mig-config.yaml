version: v1
mig-configs:
  off:
    - devices: all
      mig-enabled: false
      mig-devices: {}
  mixed:
    - devices: all
      device-filter: ["0x20B010DE", "0x233010DE:0x16C110DE"]
      mig-enabled: true
      mig-devices:
        "1g.5gb": 2
        "2g": 1
        "1c.3g.20gb": 3
    - devices: [0, 1]
      mig-enabled: false
