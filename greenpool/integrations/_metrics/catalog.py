"""The metrics, and which event or figure feeds each."""

#: By the field of ``Stats`` that they show, but for ``max_size``.
GAUGES = {
    "size": "Open connections.",
    "max_size": "The limit on open and connecting connections.",
    "idle": "Connections that are ready to lend.",
    "borrowed": "Loans that are out.",
    "waiting": "Callers in the queue.",
    "connecting": "Connects in progress.",
}
#: A name and a description, by the kind of event.
COUNTERS = {
    "borrowed": ("borrows", "Loans begun."),
    "connected": ("created", "Connections made."),
    "connect_failed": ("connect_failures", "Connects that failed or timed out."),
    "timed_out": ("borrow_timeouts", "Borrows that timed out."),
    "rejected": ("rejected", "Borrows that were refused because the queue was full."),
    "passed_over": ("passed_over", "Callers who were passed over, being too late to finish."),
    "ejected": ("ejections", "Times that an endpoint was ejected."),
    "late_closed": ("late_closed", "Connections that came after connect_timeout."),
    "reclaimed": ("reclaimed", "Tokens that were dropped without being restored."),
}
#: This counter also has the label ``reason``.
RETIRED = ("retired", "Connections retired.")
#: This gauge has a series for each endpoint, in the state that it is in now.
ENDPOINTS = ("endpoints", "Pools that find an endpoint in this state.")
ENDPOINT_LABELS = ("pool", "origin", "endpoint", "state")
#: With the kinds of event that each observes. Without the timeouts, waits would look their best
#: when the pool was at its worst.
HISTOGRAMS = {
    "wait": ("Time that a borrow took, or took to time out.", ("borrowed", "timed_out")),
    "hold": ("Time from borrow to restore.", ("restored",)),
    "connect": ("Time that a successful connect took.", ("connected",)),
}
#: In seconds.
BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
