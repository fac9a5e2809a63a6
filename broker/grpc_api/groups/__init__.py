"""`skidway.v1.GroupService`, and the calls of `AdminService` that concern groups."""

from skidway.broker.grpc_api.groups.admin import GroupAdmin
from skidway.broker.grpc_api.groups.service import GroupServicer

__all__ = ["GroupAdmin", "GroupServicer"]
