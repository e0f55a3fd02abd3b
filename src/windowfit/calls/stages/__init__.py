"""Work that takes several requests: reading input larger than the window, and writing beyond the output limit.

runner      the services that stages need, their plan, and the rules for each request
sources     which texts are taken out of a request, and how they are split into chunks
map_reduce  notes on each chunk, merged until they fit beside the question
outline     a reply that is written section by section
"""

from windowfit.calls.stages.map_reduce import plan_reading, read_in_stages
from windowfit.calls.stages.outline import OutlineWriter, get_outline_reserve
from windowfit.calls.stages.runner import StagePlan, StageServices

__all__ = ["OutlineWriter", "StagePlan", "StageServices", "get_outline_reserve", "plan_reading", "read_in_stages"]
