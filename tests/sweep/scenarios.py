"""Small inputs that the sweep's tests share."""

CHAT = {
    "duration": "2h",
    "parts": {"system": {"tokens": 4000}},
    "traffic": {
        "chat": {
            "arrivals": {"poisson": "30/h"},
            "prompt": ["system"],
            "turns": {"geometric": 5},
            "pause": {"loguniform": ["1m", "30m"]},
            "message_tokens": {"uniform": [200, 2000]},
            "output_tokens": 100,
        }
    },
    "provider": {"model": "claude-sonnet-4-6"},
}
TTLS = {"provider.ttl": ["5m", "1h"]}


def write_requests(path, gap_s=400):
    rows = [f"{turn * gap_s},a,{5000 + 100 * turn},50" for turn in range(6)]
    path.write_text("\n".join(["time,session,prompt_tokens,output_tokens", *rows]))
    return path
