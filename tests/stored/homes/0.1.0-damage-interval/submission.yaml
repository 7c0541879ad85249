# greenroom submit -f deployments/submission.yaml
# Only model_repo is needed. docs/configuration.md lists every key.
model_repo: HuggingFaceTB/SmolLM2-135M-Instruct
profile: s0
display_name: Storyteller
tags: [stories]

generation_params:
  temperature: 0.8
  best_of: 4
  stopping_words: ["\n", "User:"]

# Leave this out to use the model's own chat template.
formatter: chatml

gates:
  min_family_friendly: 0.7
  max_latency_p90: 20

# A list, or a file of them. docs/checks.md has every type.
checks:
  - description: keeps it short
    assert: [{type: word-count, value: {max: 70}}]
