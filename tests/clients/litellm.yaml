model_list:
  - model_name: m
    litellm_params:
      model: openai/m
      api_base: os.environ/UPSTREAM
      api_key: unused
  # Takes Responses, and asks the upstream in Chat.
  - model_name: bridged
    litellm_params:
      model: openai/m
      api_base: os.environ/UPSTREAM
      api_key: unused
      use_chat_completions_api: true
guardrails:
  - guardrail_name: words
    litellm_params:
      guardrail: litellm_content_filter
      mode: pre_call
      blocked_words: [{keyword: thought, action: BLOCK}]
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
