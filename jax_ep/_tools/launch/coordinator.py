"""Decides where the ranks meet: at one address of the first host, and no other."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax_ep._job import addresses
from jax_ep._job.addresses import LOOPBACK, is_loopback
from jax_ep._tools.launch.placement import Offer

# Gives `addresses.routes` of a name on each host.
Survey = Callable[[str], list[dict[str, str]]]


class Coordinator(NamedTuple):
    host: str  # What the ranks connect to.
    port: int
    listens_on: str

    def variables(self, users: Mapping[str, str]) -> dict[str, str]:
        """The user's own choice of where to listen holds, unless the job stays on loopback."""
        name, listens = "JAX_COORDINATOR_BIND_ADDRESS", addresses.join(self.listens_on, self.port)
        return {
            "JAX_COORDINATOR_ADDRESS": addresses.join(self.host, self.port),
            name: listens if is_loopback(self.listens_on) else users.get(name, listens),
        }


def parse_address(text: str) -> tuple[str, int | None]:
    try:
        return addresses.split(text)
    except ValueError as error:
        raise ValueError(f"--coordinator {error}. Write it as node1 or node1:1234.") from None


def choose(
    offers: Sequence[Offer], requested: tuple[str, int | None] | None, survey: Survey
) -> Coordinator:
    first = offers[0]
    away = [n for n, offer in enumerate(offers) if offer.network != first.network]
    name, port = requested or (_default_name(offers) if away else LOOPBACK, None)
    port = port or first.port
    if name == LOOPBACK and not away:
        return Coordinator(name, port, name)

    def refuse(why: str) -> ValueError:
        return ValueError(
            f"The coordinator cannot be at {name}: {why}. Give --coordinator an address of "
            f"{first.host.name} that every host reaches."
        )

    # Debian gives a host's own name a loopback address, so the other hosts' view counts.
    routes = survey(name)
    witness = away[0] if away else 0
    usable = [each for each in routes[witness] if not (away and is_loopback(each))]
    if not usable:
        how = "takes that for itself" if routes[witness] else "finds no address or route for it"
        raise refuse(f"{offers[witness].host.name} {how}")
    address = next((each for each in usable if routes[0].get(each) == each), usable[0])
    if not all(address in each for each in routes):
        name, routes = address, survey(address)
    if lost := [o for o, each in zip(offers, routes, strict=True) if address not in each]:
        raise refuse(f"{lost[0].host.name} has no route to it")
    owners = [o for o, each in zip(offers, routes, strict=True) if each[address] == address]
    if owners and first not in owners:
        raise refuse(f"that is {owners[0].host.name}, but rank 0 runs on {first.host.name}")
    # If a router forwards the address to the first host, it arrives where the route to it starts.
    return Coordinator(name, port, routes[0][address])


def _default_name(offers: Sequence[Offer]) -> str:
    """An ssh name may be an alias, so we prefer the addresses of the ssh connections."""
    first, *others = offers
    if first.host.is_local or is_loopback(first.address):
        seen = (offer.launcher_address for offer in others if not offer.host.is_local)
        name = next((each for each in seen if not is_loopback(each)), "")
    else:
        name = first.address
    return name or first.host.name.rpartition("@")[2]
