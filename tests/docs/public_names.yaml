# What people's programs may use. See test_public_names.py.
commands:
  greenroom: [--version]
  greenroom submit: [-f, --file, --revision, --profile, --checks, --data, --tag, --set, --refresh, --no-wait, --verbose,
    -v, --json]
  greenroom choose: [-f, --file, --subfolder, --vary, --dry-run, --revision, --profile, --checks, --data, --tag,
    --set, --refresh, --no-wait, --verbose, -v, --json]
  greenroom check: [-f, --file, --revision, --profile, --checks, --data, --tag, --set, --json]
  greenroom quantize: [--profile, --revision, --subfolder, --device, --calibration, --data, --no-damage, --json]
  greenroom serve: [--port, --host, --device, --reward-model, --engine-url, --exact, --idle-seconds]
  greenroom list: [--tag, --json]
  greenroom show: [--flagged, --samples, --json]
  greenroom logs: [--service, --json]
  greenroom chat: [--memory, --json]
  greenroom resubmit: [--revision, --profile, --checks, --data, --tag, --set, --refresh, --no-wait, --verbose, -v,
    --json]
  greenroom deactivate: [--force, --why, --json]
  greenroom activate: [--why, --json]
  greenroom teardown: [--force, --why, --json]
  greenroom profile: [--url, --model, --max-tokens, --api-key-env, --data, --set, --verbose, -v, --json, --clients,
    --rate, --requests, --latency-budget]
  greenroom score: [--url, --model, --max-tokens, --api-key-env, --data, --set, --verbose, -v, --json, --samples,
    --width, --clients, --judge, --checks, --fresh]
  greenroom judge: [--judge, --judge-model, --friendly-label, --json]
  greenroom compare: [--limit, --json]
  greenroom report: [--format, -o, --output, --json]
  greenroom promote: [--force, --why, --json]
  greenroom rollout: [--steps, --step-minutes, --force, --why, --json]
  greenroom rollback: [--why, --json]
  greenroom blend: [--reward, --display-name, --force, --json]
  greenroom battles: []
  greenroom battles export: [--for-training, --json]
  greenroom battles import: [--force, --json]
  greenroom leaderboard: [--limit, --csv, --json]
  greenroom reward: []
  greenroom reward test: [--data, --device, --json]
  greenroom reward train: [--data, --base, --against, --epochs, --device, --verbose, -v, --json]
  greenroom pin: [--json]
  greenroom unpin: [--json]
  greenroom up: [--port, --gateway-port, --verbose, -v, --json]
  greenroom gateway: [--host, --port]
  greenroom configure: [-f, --file, --test-notifications, --json]
  greenroom watch: []
  greenroom watch add: [-f, --file, --revision, --profile, --checks, --data, --tag, --set, --keep, --json]
  greenroom watch list: [--json]
  greenroom watch remove: [--json]
  greenroom pause: [--json]
  greenroom resume: [--json]
  greenroom doctor: [--json]
  greenroom gc: [--dry-run, --keep-gb, --json]
keys:
  platform: [hub, store, target, evaluation, arena]
  platform.hub: [internal_authors, mirror_namespace, mirror_deadline, preflight_deadline]
  platform.store: [type, path, bucket, prefix, endpoint_url, region, credentials, bucket_block, transfers, cache_gb]
  platform.target: [namespace, credentials, installation, image, vllm_image, service_account, s3_secret, tokens_secret,
    prefect_api_url, gpu_type, gpu_memory_gb, gpu_resource, replicas, reward_gpu, profiler, node_selector, tolerations,
    labels, environment, resources, volume_claims, type, device, slots, max_live_services, shared_memory, shared_memory_gb,
    package_deadline, deploy_deadline, idle_seconds, engine, vllm_program, vllm_args, min_gpus, max_gpus]
  platform.evaluation: [stress_requests, warmup_requests, sweep_clients, sweep_rates, sweep_requests, sweep_prompt_words,
    latency_budget, samples, max_interval_width, score_clients, held_out_replies, data, fluency_model, judge, judge_model,
    judge_friendly_label, preference_judge, preference_judge_model, checks, check_repeats, rubric_judge, rubric_judge_model,
    embedding_model, gates, request_timeout, stress_deadline, profile_deadline, score_deadline]
  platform.evaluation.gates: [max_failed_stress_requests, max_damage_kl, health, min_family_friendly, max_champion_deficit,
    max_latency_p90, min_throughput]
  platform.arena: [public_url, request_timeout, keep_texts_days, min_battles, anchor, anchor_rating, auto_promote,
    retire_after_battles, retire_after_idle_hours, retire_below_champion, teardown_after_hours]
  submission: [model_repo, revision, subfolder, profile, display_name, developer_uid, generation_params, formatter,
    reward_model, gates, checks, data, tags]
  submission.generation_params: [temperature, top_p, min_p, top_k, presence_penalty, frequency_penalty, repetition_penalty,
    stopping_words, max_input_tokens, best_of, max_output_tokens]
  submission.formatter: [memory_template, prompt_template, bot_template, user_template, response_template, truncate_by_message]
  submission.gates: [max_failed_stress_requests, max_damage_kl, health, min_family_friendly, max_champion_deficit,
    max_latency_p90, min_throughput]
routes:
  gateway: ['POST /models/{name}/chat', 'POST /v1/models/{name}:predict', 'POST /models/{name}/predict', POST /v1/chat/completions,
    POST /v1/completions, GET /v1/models, 'GET /v1/models/{name}', GET /battles, POST /battles, POST /battles/deal,
    'POST /battles/{battle_id}/vote', 'DELETE /battles/{battle_id}/vote', POST /feedback, POST /hooks/huggingface,
    GET /, GET /leaderboard.csv, 'GET /submissions/{name}.json', 'GET /submissions/{name}/report', 'GET /submissions/{name}/samples',
    'GET /submissions/{name}', 'POST /submissions/{name}/{action}', GET /compare, GET /choices, 'GET /choices/{choice_id}',
    GET /rollout, POST /rollout, 'POST /rollout/{rollout_id}/abort', GET /submit, POST /submit, GET /chat, POST
      /chat, GET /battle, POST /battle, POST /battle/vote, GET /login, POST /login, POST /logout, GET /health, GET
      /metrics]
  service: [POST /chat, POST /reward, POST /logprobs, 'POST /v1/models/{name}:predict', GET /v1/models, 'GET /v1/models/{name}',
    POST /v1/completions, POST /v1/chat/completions, GET /health, GET /metrics]
record:
  fields: [submission_id, submission_type, model_repo, model_folder, revision, subfolder, model_name, display_name,
    tags, model_group, developer_uid, is_internal_developer, ranking_group, timestamp, us_pacific_date, model_architecture,
    model_num_parameters, model_size, source_bytes, estimate, base_model, base_revision, language_model, reward_model,
    reward_model_revision, profile, gpu_counts, generation_params, formatter, data, best_of, max_input_tokens, max_output_tokens,
    warnings, status, error, service_name, service_url, artifact, stages, history, pinned, watch, flow_run_id, budgets,
    damage, stress, champion_comparison, health, checks, family_friendly_score, family_friendly_standard_error,
    family_friendly_interval, family_friendly_samples, family_friendly_conversations, family_friendly_failed, family_friendly_errors,
    family_friendly_parts, judge, probe_set, empty_share, cut_off_share, repeated_share, flagged_replies, latencies,
    open_loop, throughput_3p7s, latency_budget, throughput_at_budget, earlier_results, verdict, reasons, gate_results,
    summary, forced_by, num_battles, num_wins, num_ties, win_ratio, celo_rating, celo_interval, celo_order_interval,
    celo_anchor, rank, against_champion, members]
python:
  greenroom.blocks: [ArenaBlock, EvaluationBlock, HubBlock, StoreBlock, TargetBlock]
  greenroom.errors: [GreenroomError, BadInputError, IncompleteRepoError, TransientError, DeadlineError]
  greenroom.flows.submit.submit: [model_repo, revision, subfolder, profile, display_name, developer_uid, generation_params,
    formatter, reward_model, gates, refresh, announced, checks, data, tags]
  greenroom.flows.choose.choose: [models, vary, revision, subfolder, profile, display_name, developer_uid, generation_params,
    formatter, reward_model, gates, checks, data, tags, refresh]
  greenroom.flows.package.package: [model_repo, revision, subfolder, profile, refresh, data]
  greenroom.flows.profile.profile: [submission_id, evaluation, stop_at_reject]
  greenroom.flows.score.score: [submission_id, evaluation, fresh, stop_at_reject]
  greenroom.flows.reward.reward: [out, data, base, against, epochs, device]
  greenroom.flows.rollout.rollout: [submission_id, steps, step_minutes, why, force]
  greenroom.flows.deactivate.deactivate: [submission_id, why, force]
  greenroom.flows.teardown.teardown: [submission_id, why, force]
  greenroom.flows.watch.watch: []
  greenroom.flows.reap.reap: []
  greenroom.flows.rank.rank: []
  greenroom.flows.canary.canary: []
