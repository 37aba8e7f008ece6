"""Without this, Ray may lose CPUs or GPUs when a trial's request is cancelled, and a sweep hang."""

from typing import Any

import ray
from ray.air.execution.resources.placement_group import PlacementGroupResourceManager

from tune_sgd.patches.tune.base import CONTROLLER, Around, workaround
from tune_sgd.pool.group_removal import remove_group, wait_until_removable


class _CarefulResourceManager(PlacementGroupResourceManager):
    """Tune asks for a group for each pending trial, and cancels it when an actor is reused."""

    def cancel_resource_request(self, resource_request: Any) -> None:
        staged = self._request_to_staged_pgs[resource_request]
        if not staged:
            super().cancel_resource_request(resource_request)
            return
        group = staged.pop()
        wait_until_removable(group)
        # Tune takes any of the staged groups, so it is shown this one alone.
        self._request_to_staged_pgs[resource_request] = {group}
        try:
            super().cancel_resource_request(resource_request)
        finally:
            self._request_to_staged_pgs[resource_request] = staged

    def clear(self) -> None:
        for staged in self._request_to_staged_pgs.values():
            while staged and ray.is_initialized():
                remove_group(staged.pop())
        super().clear()


@workaround(CONTROLLER, "_maybe_add_actors")
def cancel_carefully(controller: Any) -> Around:
    manager = controller._actor_manager._resource_manager
    # Read here, where a renamed attribute costs only a warning.
    manager._request_to_staged_pgs  # noqa: B018
    if type(manager) is PlacementGroupResourceManager:
        manager.__class__ = _CarefulResourceManager
    yield None
