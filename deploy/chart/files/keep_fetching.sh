# Runs `modelstage fetch` in a pod of a LeaderWorkerSet, and tries again without a restart of the container. The
# controller recreates a group as soon as it has started if any of its containers has ever restarted.
#
# It waits out a store that is unavailable (5), and gives up at once on a bad setting (2). After any other failure it
# tries four more times, and then exits so that the pod's status shows the reason.
trap 'kill $! 2>/dev/null; wait $!; exit' TERM
failures=0
while :; do
  modelstage fetch "$@" &
  wait $!
  code=$?
  [ $code = 5 ] || failures=$((failures + 1))
  if [ $code = 0 ] || [ $code = 2 ] || [ $failures = 5 ]; then
    exit $code
  fi
  sleep 15 &
  wait $!
done
