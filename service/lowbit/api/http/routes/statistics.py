"""Routes for Triton's statistics extension."""

from fastapi import Request

from lowbit.api.access import Role
from lowbit.api.http.routes.dependencies import NameOf, ServiceOf, make_router, model_route
from lowbit.api.http.schemas import protocol as schemas
from lowbit.api.protocol.statistics import describe_statistics

router = make_router("statistics", Role.CALLER)


@router.get("/v2/models/stats")
async def all_statistics(service: ServiceOf) -> schemas.Statistics:
    return schemas.Statistics(**describe_statistics(service, None, None))


@model_route(router, "GET", "/stats")
async def model_statistics(name: NameOf, service: ServiceOf, request: Request) -> schemas.Statistics:
    """Every loaded version, unless the path names one."""
    return schemas.Statistics(**describe_statistics(service, name, request.path_params.get("version")))
