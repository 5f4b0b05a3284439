# unstall in front of a LiteLLM gateway. Clients keep the gateway's key.
# Their base URL is http://127.0.0.1:8484/v1, or for Anthropic's clients, the same without /v1.
name: unstall

services:
  unstall:
    build: ../..
    image: unstall:0.1.0
    environment:
      # A bare origin, so that every path of the gateway stays reachable.
      UNSTALL_UPSTREAM: http://gateway:4000
      UNSTALL_MODE: ${UNSTALL_MODE:-recover}
      UNSTALL_ADMIN_PORT: "8485"
      UNSTALL_ADD_FORWARDED: "true"
      UNSTALL_DRAIN_DELAY: "0" # No load balancer has to notice.
      UNSTALL_SHUTDOWN_GRACE: "600"
      UNSTALL_MAX_HELD_TOTAL_BYTES: 224MB
    ports:
      - 127.0.0.1:8484:8484
      - 127.0.0.1:8485:8485
    depends_on: [gateway]
    restart: unless-stopped
    stop_grace_period: 610s # More than drain_delay and shutdown_grace together.
    mem_limit: 2048m # See docs/deployment.md, under Memory.
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  gateway:
    image: litellm/litellm:${LITELLM_VERSION:-v1.116.0}
    command: [--config, /etc/litellm.yaml, --port, "4000"]
    environment:
      LITELLM_MASTER_KEY: ${LITELLM_MASTER_KEY:?set it to the key that clients are to use, starting with sk-}
      MODEL_BASE_URL: ${MODEL_BASE_URL:?set it to the base URL of an OpenAI-compatible model server}
      MODEL_API_KEY: ${MODEL_API_KEY:-none}
    volumes:
      - ./litellm.yaml:/etc/litellm.yaml:ro
    extra_hosts: ["host.docker.internal:host-gateway"]
    restart: unless-stopped
