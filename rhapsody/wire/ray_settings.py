"""The variables that keep Ray closed and quiet, in every process that starts it or connects to it."""

import os

from rhapsody.messages.allocation import Place

_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this only keeps Ray from looking for its own address on the way to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill our actors for what other tasks use
    "RAY_ROTATION_MAX_BYTES": str(4 << 20),  # its logs are in memory
    "RAY_ROTATION_BACKUP_COUNT": "1",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_failure_threshold": "4",
}

POOL_SETTINGS = {
    # Even once a node is known to be dead, a task that ran there is retried only when its connection fails.
    "RAY_grpc_client_keepalive_time_ms": "10000",
    "RAY_grpc_client_keepalive_timeout_ms": "30000",
}


def token_path(place: Place) -> str:
    return os.path.join(place.scratch, "token")


def ray_settings(place: Place) -> dict[str, str]:
    # Four checks fail in 71% to 81% of the node timeout. A node that is only cut off has ended its work at 60%.
    return _SETTINGS | {
        "RAY_AUTH_TOKEN_PATH": token_path(place),
        "RAY_health_check_period_ms": str(round(50 * place.node_timeout)),
        "RAY_health_check_timeout_ms": str(round(140 * place.node_timeout)),
    }
