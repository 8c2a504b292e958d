# Each daemon's --metrics-listen address. This one is the Compose file's.
- targets: ["quantd:7471"]
