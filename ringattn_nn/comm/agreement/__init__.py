"""Making sure at every call that the ranks were given the same job.

Transports do not notice a wrong size or dtype: they deliver garbage, hang or abort the process.
"""

from ringattn_nn.comm.agreement.comparison import Agreement, agree, wants_gradient
from ringattn_nn.comm.agreement.reports import fingerprint, report_of
from ringattn_nn.comm.errors import RankMismatchError

__all__ = ["Agreement", "RankMismatchError", "agree", "fingerprint", "report_of", "wants_gradient"]
