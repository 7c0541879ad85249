# greenroom submit -f submission.yaml --no-wait
# For a cluster. We have run neither of these two models.
model_repo: mistralai/Mistral-Nemo-Instruct-2407
profile: s0
reward_model: OpenAssistant/reward-model-deberta-v3-large-v2

gates:
  max_latency_p90: 4
