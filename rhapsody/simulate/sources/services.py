"""No source tells of a service's calls, so a simulated one only holds its replicas' resources."""

from rhapsody.messages.allocation import Shape
from rhapsody.messages.services import ServicePlan


def resting_service(name: str, shape: Shape, replicas: int) -> ServicePlan:
    """As a pool, so that it takes the tasks that are routed to it."""
    return ServicePlan(name, shape, None, "/", replicas, max_batch=0)
