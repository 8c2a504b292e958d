# On top of compose.yaml. Needs the NVIDIA Container Toolkit.
services:
  quantd:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
