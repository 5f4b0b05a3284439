model_list:
  - model_name: m
    litellm_params:
      model: openai/m
      api_base: os.environ/UPSTREAM
      api_key: unused
      # LiteLLM refuses an effort for a model that it does not know: Chat needs this, and Responses the `model_info`.
      allowed_openai_params: [reasoning_effort]
    model_info: {supports_reasoning: true}
  - model_name: unknown
    litellm_params: {model: openai/unknown, api_base: os.environ/UPSTREAM, api_key: unused}
  # Takes Responses, and asks the upstream in Chat.
  - model_name: bridged
    litellm_params:
      model: openai/m
      api_base: os.environ/UPSTREAM
      api_key: unused
      allowed_openai_params: [reasoning_effort]
      use_chat_completions_api: true
litellm_settings:
  telemetry: false
  cache: true
  cache_params: {type: local, mode: default_off}
router_settings:
  # What one test leaves behind must not reach the next.
  num_retries: 0
  disable_cooldowns: true
general_settings:
  master_key: os.environ/OPENAI_API_KEY
