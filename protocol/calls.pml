/* Serving calls outside a service. Each of 3 ranks makes 2 calls, and changes its weights between them.
 * Rank 2 may die, or be counted as lost while it runs on.
 */
#define P 3
#define SERVICE false

byte span[P], version[P], vote[P * P], span_of[P * P];
bool waits[P], lost[P];  /* whether each rank has lost rank 2 */

#define FINISHED (span[0] == 2 && span[1] == 2 && (span[2] == 2 || dead[2]))
#define KNOWS(p, q) (q != 2 || !lost[p])
#ifdef WITHOUT_THE_SAME_SPAN
#define SERVES(p, q) waits[p]
#else
#define SERVES(p, q) (waits[p] && span_of[AT(q, p)] == span[p])
#endif

inline may_wait(yes) {
#ifndef WITHOUT_ANSWER_WHILE_WAITING
  waits[p] = yes
#else
  skip
#endif
}
inline on_asking() { span_of[p * P + q] = span[p] }
/* The rows say which weights their owner expects. */
inline on_reading() { assert(rows == 10 * q + version[p] + 1) }
/* To the other peer, or else to the rank's own copy. */
inline reroute() {
  if :: failed -> wanted = 7 & ~(1 << p | failed); failed = 0 :: else fi;
  if :: lost[p] -> wanted = wanted & ~4 :: else fi
}

#include "slots.pml"

#define VOTED(p, q) (q == p || !KNOWS(p, q) || vote[AT(q, p)] > span[p])

proctype rank(byte p) provided (!dead[p]) {
  byte q, wanted, left, failed, rows;
  do
  :: atomic {
       span[p] < 2 -> rows = 10 * p + version[p] + 1;
       wanted = (span[p] == 0 -> (p == 0 -> 6 : (p == 1 -> 1 : 0)) : (p == 0 -> 2 : 0))
     }
     request();
     /* After an interrupt, this is the start of the next call. */
     waits[p] = true;
#ifndef WITHOUT_VOTE_WHEN_ANSWERED
     EACH(QUIET, 7 & ~BIT(p));
#endif
     vote[AT(p, (p + 1) % P)] = span[p] + 1;
     vote[AT(p, (p + 2) % P)] = span[p] + 1;
     atomic { !computing[p] && EACH(VOTED, 7) -> waits[p] = false; span[p]++; version[p]++ }
  :: else -> break
  od
}

init {
  atomic { run rank(0); run rank(1); run rank(2); run answerer(0); run answerer(1); run answerer(2) }
  if
  :: dead[2] = true; if :: lost[0] = true; lost[1] = true :: lost[1] = true; lost[0] = true fi
  :: lost[0] = true; lost[1] = true; dead[2] = true  /* it ends when it finds itself named */
  :: skip
  fi
}
