model_list:
  - model_name: $model
    litellm_params: {model: openai/$model, api_base: "$upstream", api_key: $key}
litellm_settings: {telemetry: false, num_retries: 0}
general_settings: {master_key: $key, disable_spend_logs: true}
