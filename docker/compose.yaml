# One container, whose actors are its child processes: docker compose -f docker/compose.yaml up
name: aiodag

include:
  - monitoring/compose.yaml

services:
  aiodag:
    image: aiodag-serve:cpu
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: cpu
      args:
        TORCH_CPU_INDEX:
    env_file:
      - path: .env
        required: false
    environment:
      AIODAG_TARGET: ${AIODAG_TARGET-first_graph.py:graph}
      AIODAG_PORT: 8000
      AIODAG_DRAIN_TIMEOUT: ${AIODAG_DRAIN_TIMEOUT:-30}
      # These stay unset unless you set them. An empty key would be an error.
      AIODAG_API_KEY:
      AIODAG_ADMIN_KEY:
      AIODAG_WORKERS:
      AIODAG_MODEL:
      AIODAG_STAGES:
      HF_TOKEN:
    ports:
      - 127.0.0.1:${AIODAG_PORT:-8000}:8000
    volumes:
      - models:/models
      - ${APP_DIR:-../examples}:/app:ro
    # The parts of a duration add up: the drain, and 15 s more for the actors to stop.
    stop_grace_period: ${AIODAG_DRAIN_TIMEOUT:-30}s15s
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    ulimits:
      nofile: 65536

volumes:
  models:
