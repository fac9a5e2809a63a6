"""`skidway.v1.AccessService`."""

from __future__ import annotations

from skidway.broker.grpc_api.calls import Context, Servicer, caller_of, deadline_of, handler
from skidway.v1 import access_pb2 as pb


class AccessServicer(Servicer):
    @handler
    async def CreateUser(self, request: pb.CreateUserRequest, context: Context) -> pb.CreateUserResponse:
        return await self.operations.users.create(caller_of(context), request, deadline_of(context))

    @handler
    async def AlterUser(self, request: pb.AlterUserRequest, context: Context) -> pb.AlterUserResponse:
        return await self.operations.users.alter(caller_of(context), request, deadline_of(context))

    @handler
    async def DeleteUser(self, request: pb.DeleteUserRequest, context: Context) -> pb.DeleteUserResponse:
        return await self.operations.users.delete(caller_of(context), request, deadline_of(context))

    @handler
    async def ListUsers(self, request: pb.ListUsersRequest, context: Context) -> pb.ListUsersResponse:
        return await self.operations.users.list_users(caller_of(context), request, deadline_of(context))

    @handler
    async def Grant(self, request: pb.GrantRequest, context: Context) -> pb.GrantResponse:
        return await self.operations.users.grant(caller_of(context), request, deadline_of(context))

    @handler
    async def Revoke(self, request: pb.RevokeRequest, context: Context) -> pb.RevokeResponse:
        return await self.operations.users.revoke(caller_of(context), request, deadline_of(context))

    @handler
    async def ExportUsers(self, request: pb.ExportUsersRequest, context: Context) -> pb.ExportUsersResponse:
        return await self.operations.users.export(caller_of(context), deadline_of(context))

    @handler
    async def ImportUser(self, request: pb.ImportUserRequest, context: Context) -> pb.ImportUserResponse:
        return await self.operations.users.import_user(caller_of(context), request, deadline_of(context))
