/* The resume handshake of src/link/verbs/session/session.cc, for the spin model checker.
 *
 * Two sides each send PACKETS packets. Either may dial at any time, so redials cross. Any connection but the last
 * may be cut at any time, also in the middle of a resume, and side 1 may restart. Every packet must be delivered
 * once and in order, and no run may stop short unless the restart has ended the session.
 *
 * NO_DRAIN and NO_ORDER each leave out one rule, and must fail. */
#ifndef CONNECTIONS
#define CONNECTIONS 4
#endif
#define PACKETS 2
#define NONE 255
#define REPORT 100 /* added to the count that a report carries */

/* A connection's number is its rank. Each has an end at both sides. */
#define END(c, s) (2 * (c) + (s))
mtype = { unborn, accepted, established, gone };
mtype state[2 * CONNECTIONS] = unborn;
chan arrived[2 * CONNECTIONS] = [PACKETS + 1] of { byte };
bool cut[CONNECTIONS];
byte dialled = 1;

byte current[2], floor[2], next[2], sent[2], acknowledged[2], received[2];
bool awaits_count[2], ended[2], restarted;

#define LIVE(c, s) (state[END(c, s)] == accepted || state[END(c, s)] == established)
#ifdef NO_ORDER
#define SUCCEEDS(c) (c < CONNECTIONS && c != current[me] && state[END(c, me)] == established)
#else
#define SUCCEEDS(c) (c < CONNECTIONS && c > floor[me] && state[END(c, me)] == established)
#endif
#define HAS_SUCCESSOR (SUCCEEDS(1) || SUCCEEDS(2) || SUCCEEDS(3) || SUCCEEDS(4))
#define CUR END(current[me], me)
#define RUNS (current[me] != NONE && state[CUR] == established)
#define IS_BROKEN (!RUNS || cut[current[me]] || !LIVE(current[me], 1 - me))

/* A reliable connection skips nothing: after one loss, nothing more arrives. */
inline post(value) {
  if
  :: !cut[current[me]] && LIVE(current[me], 1 - me) ->
    arrived[END(current[me], 1 - me)]!value;
    if
    :: value < REPORT -> acknowledged[me] = value + 1
    :: else
    fi
  :: else -> cut[current[me]] = true
  fi
}

proctype side(byte me) {
  byte value, c;
end:
  do
  :: d_step { /* sends, or sends again */
    !ended[me] && RUNS && !awaits_count[me] && next[me] < PACKETS ->
    post(next[me]);
    next[me]++;
    sent[me] = (next[me] > sent[me] -> next[me] : sent[me])
  }
  :: d_step { /* receives, also while it drains */
    !ended[me] && current[me] != NONE && len(arrived[CUR]) > 0 ->
    arrived[CUR]?value;
    if
    :: value >= REPORT ->
      assert(awaits_count[me] && acknowledged[me] <= value - REPORT && value - REPORT <= sent[me]);
      next[me] = value - REPORT;
      awaits_count[me] = false
    :: else ->
      assert(!awaits_count[me] && value == received[me]);
      received[me]++
    fi;
    value = 0
  }
  :: d_step { /* dials; while there are connections to spare, even for no reason */
    !ended[me] && dialled < CONNECTIONS && !restarted && !HAS_SUCCESSOR ->
    state[END(dialled, me)] = established;
    state[END(dialled, 1 - me)] = accepted;
    dialled++
  }
  :: d_step { /* the new process knows no such session, and refuses */
    !ended[me] && restarted && IS_BROKEN && !HAS_SUCCESSOR -> ended[me] = true
  }
  :: d_step { /* leaves its connection, for an error or for a later one */
    !ended[me] && RUNS && (IS_BROKEN || HAS_SUCCESSOR) -> state[CUR] = gone
  }
  :: d_step { /* has drained it */
#ifdef NO_DRAIN
    current[me] != NONE && state[CUR] == gone ->
#else
    current[me] != NONE && state[CUR] == gone && len(arrived[CUR]) == 0 ->
#endif
    current[me] = NONE
  }
  :: d_step { /* takes up the latest, and reports its count */
    !ended[me] && current[me] == NONE && HAS_SUCCESSOR ->
    for (c : 1 .. CONNECTIONS - 1) {
      if
      :: SUCCEEDS(c) -> current[me] = c
      :: else
      fi
    }
    c = 0;
    floor[me] = current[me];
    awaits_count[me] = true;
    post(REPORT + received[me])
  }
  od
}

/* The two ends of a connection learn of it at different times, and in any order with other connections. */
proctype network(byte c) {
end:
  do
  :: d_step { state[END(c, 0)] == accepted && !cut[c] -> state[END(c, 0)] = established }
  :: d_step { state[END(c, 1)] == accepted && !cut[c] -> state[END(c, 1)] = established }
  :: d_step { c < dialled && c < CONNECTIONS - 1 && !cut[c] -> cut[c] = true }
  od
}

init {
  byte c;
  atomic {
    state[END(0, 0)] = established;
    state[END(0, 1)] = established;
    run side(0);
    run side(1);
    for (c : 0 .. CONNECTIONS - 1) { run network(c) }
  }
  if
  :: d_step {
    for (c : 0 .. CONNECTIONS - 1) { state[END(c, 1)] = gone }
    restarted = true;
    ended[1] = true
  }
  :: skip
  fi;
  timeout;
  assert(restarted && ended[0] || received[0] == PACKETS && received[1] == PACKETS)
}
