# docker compose --file compose.yaml --file compose.gpu.yaml up --detach
services:
  ray-worker:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
