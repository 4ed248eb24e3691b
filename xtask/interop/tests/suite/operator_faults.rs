//! What the operator's tools report and do when a cluster is not as it should be.
