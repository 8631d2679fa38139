"""`llama service`: a server that starts at login or boot."""

from llama_wizard.wizard.flags import Commands, Flags, ServerName, Targets, with_field_flags


@with_field_flags
def install(flags: Flags, targets: Targets = None) -> None:
    """Serve now, at each login, and again after a failure. Takes what `llama serve` takes."""
    from llama_wizard.wizard.actions import services, serving

    services.install(serving.origin_of(targets or [], flags))


def remove(name: ServerName = None) -> None:
    """Stop a service, and remove it."""
    from llama_wizard.wizard import output
    from llama_wizard.wizard.actions import services, serving

    if not services.remove(serving.server_name(name)):
        output.say(f"{name or 'The server of several models'} has no service.")


COMMANDS: Commands = {"install": install, "remove": remove}
