"""A TCP relay on loopback, through which a test can stall or cut a real connection."""

import asyncio
from contextlib import asynccontextmanager, suppress

from tests.support.processes import free_ports


@asynccontextmanager
async def relay(target_port, before_passing, port=None):
    """Yields its port. It awaits `before_passing(count)` before each block, in either direction.

    `count` is the bytes so far in that direction of that connection, with the block's. To cut the
    connection, raise ConnectionError.
    """
    handlers = []

    async def pump(reader, writer):
        count = 0
        with suppress(ConnectionError):
            while block := await reader.read(2**16):
                count += len(block)
                await before_passing(count)
                writer.write(block)
                await writer.drain()
        writer.transport.abort()

    async def connect(reader, writer):
        target_reader, target_writer = await asyncio.open_connection("127.0.0.1", target_port)
        try:
            await asyncio.gather(pump(reader, target_writer), pump(target_reader, writer))
        finally:
            writer.transport.abort()
            target_writer.transport.abort()

    def accept(reader, writer):
        handlers.append(asyncio.create_task(connect(reader, writer)))

    port = port or free_ports()
    server = await asyncio.start_server(accept, "127.0.0.1", port)
    try:
        yield port
    finally:
        server.close()
        for handler in handlers:
            handler.cancel()
        await asyncio.gather(*handlers, return_exceptions=True)
