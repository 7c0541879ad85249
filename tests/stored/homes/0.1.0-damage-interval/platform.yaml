# greenroom configure -f deployments/platform.yaml
# For one machine with a GPU. Every section and key is optional: see docs/configuration.md.
hub:
  internal_authors: [our-org]

store:
  type: folder
  path: ~/greenroom-artifacts

target:
  type: local
  device: auto
  max_live_services: 2

evaluation:
  sweep_clients: [1, 3, 5, 6, 8, 10]
  sweep_requests: 200
  sweep_prompt_words: 700
  samples: 5000
  max_interval_width: 0.1
  gates:
    min_family_friendly: 0.7

# To hear of each verdict in Slack, set the variable and remove the comment marks: see docs/notifications.md.
# notifications:
#   - block: slack-webhook/releases
#     url: "{{ $SLACK_WEBHOOK_URL }}"
#     events: [verdict, failed, champion.changed, champion.down, rollout.aborted]
