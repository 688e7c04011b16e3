# A vision-language model on vLLM, across two cards, behind Ray Serve. See docs/other-models.md.
# It has not been run. The nodes need `ray[serve,llm]`, which the image of cluster/Dockerfile lacks.
proxy_location: EveryNode  # So each of the job's workers finds the server on its own node.
http_options:
  host: 127.0.0.1  # The server checks no key, so nothing outside a node may reach it.
  port: 8000
applications:
  - name: captioner
    route_prefix: /
    import_path: ray.serve.llm:build_openai_app
    args:
      llm_configs:
        - model_loading_config:
            model_id: my-model  # As in openai:my-model
            model_source: Qwen/Qwen3-VL-32B-Instruct
          engine_kwargs:
            tensor_parallel_size: 2  # Cards for each replica. This model needs two of 48 GB or more.
            max_model_len: 4096
            limit_mm_per_prompt: {image: 1, video: 0}
          deployment_config:
            max_ongoing_requests: 128  # Set the job's requests_in_flight to this times the replicas.
            autoscaling_config: {min_replicas: 1, max_replicas: 2, target_ongoing_requests: 64}
