# Sends every model name to one OpenAI-compatible server. Replace it with your gateway's own configuration.
model_list:
  - model_name: "*"
    litellm_params:
      model: openai/*
      api_base: os.environ/MODEL_BASE_URL
      api_key: os.environ/MODEL_API_KEY
