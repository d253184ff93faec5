"""The pages for people: the status page and the API's documentation."""

from lowbit.api.routing import make_router

router = make_router("pages", None)
