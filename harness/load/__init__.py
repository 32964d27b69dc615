"""The load engine. It names no protocol: each supplies a `harness.protocol.workload.Workload`.

    command process   runner, capacity → coordinator → worker_manager
    master process    master, which relays the messages of ipc
    worker process    worker → schedule → generator → send_batching → stream_evaluator
    command process   aggregator → result_builder

`master`, `worker` and `locust` import Locust, which monkey-patches the process. Never import them
where grpcio or asyncio runs.
"""
