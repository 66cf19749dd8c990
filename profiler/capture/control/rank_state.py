"""The one word that `profiler status` shows for a rank."""


def rank_state(*, is_recording: bool, has_window: bool, is_publishing: bool, is_hanging: bool, is_armed: bool) -> str:
    if has_window:
        return "recording" if is_recording else "warming up"
    if is_publishing:
        return "publishing"
    if is_hanging:
        return "hanging"
    return "armed" if is_armed else "idle"
