# serve deploy deploy/ray/serve.yaml
# Every node needs LOWBIT_JOBS_DB in its environment, and the keys if you use them.
http_options:
  host: 127.0.0.1  # 0.0.0.0 to serve other machines
  port: 8000
applications:
  - name: lowbit
    route_prefix: /
    import_path: lowbit.ray_serve:build
    # The options of `lowbit serve`. Both folders must be shared by all nodes.
    args:
      paths: [/mnt/lowbit/models]
      data_dir: /mnt/lowbit/data
    deployments:
      - name: lowbit
        num_replicas: 2
