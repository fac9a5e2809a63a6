"""One module for each request that is served, named as in `skidway.wire.kafka.messages`.

Having a module here is what makes a request served and advertised, in every version that the codec knows. Each defines
`async def handle(session, request)`, which fills in the response's fields for all versions; the codec sends those that
the client's version has. A module is imported when its request first comes, so none may import another.
"""
