# DiffusionGemma on one GPU: DENOISED_API_KEY=... docker compose -f configs/compose.yaml up
services:
  denoised:
    image: denoised:cuda
    build:
      context: ..
      target: cuda
    ports:
      - "8081:8081"
    environment:
      DENOISED_HF_REPO: diffusiongemma
      DENOISED_API_KEY: ${DENOISED_API_KEY:?set DENOISED_API_KEY to a long random text}
      DENOISED_AUDIT_LOG: /models/audit.jsonl
      DENOISED_QUEUE_TIMEOUT_MS: "120000"
    volumes:
      - models:/models
    restart: unless-stopped
    # Longer than --drain-timeout, or Docker kills running requests.
    stop_grace_period: 45s
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  models:
