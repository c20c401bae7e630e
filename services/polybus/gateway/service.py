"""Runs the gateway."""

from aiohttp import web

from polybus.runtime.service import Service


async def run(service: Service) -> None:
    settings = service.settings.gateway
    runner = web.AppRunner(web.Application(), access_log=None)
    await runner.setup()
    await web.TCPSite(runner, settings.host, settings.port).start()
    await service.stopping.wait()
    await runner.cleanup()
