"""What a start shows of itself: progress records, their summary, metrics, HTTP and logs."""
