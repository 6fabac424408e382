/* A service that loses rank 2 and lets a newcomer into its slot. Process 3 is the newcomer.
 *
 * Rank 0 has two threads. The lost process may only have been paused, and write on. Rank 1 stands in for its expert,
 * and frees that copy once the newcomer has it.
 */
#define P 4
#define SERVICE true

mtype = { OLD, NONE, NEW }
mtype view[2] = OLD;       /* who ranks 0 and 1 count as rank 2 */
bool mask[2];              /* they have published the loss of the old one */
bool holds[P] = true;      /* the expert that moves */
bool announced, follows;   /* by the newcomer, and in rank 0's table */
bool acknowledged;
byte returned;             /* the calls of processes that live on */
byte by_old_table;         /* rank 0's chunks under way that were routed before it followed */

#ifdef WITHOUT_FRESH_REGIONS
#define PLACE(p) (p == 3 -> 2 : p)
#else
#define PLACE(p) (p)
#endif
#define AT(p, q) (PLACE(p) * P + (q))
#ifdef NEWCOMER_ASKS
#define FINISHED (returned == 1 && !holds[1])
#else
#define FINISHED (returned == 2 && !holds[1])
#endif
#define VIEW(p) view[(p) % 2]
#define KNOWS(p, q) \
  (p < 2 -> (q < 2 || q == 2 && VIEW(p) == OLD || q == 3 && VIEW(p) == NEW) : (q < 2 && (p == 2 || VIEW(q) == NEW)))
#ifdef WITHOUT_WAIT_FOR_ONE_INCARNATION
#define AWAITS(p, q) (q < 2 || p >= 2 || VIEW(p) != NONE)
#else
#define AWAITS(p, q) KNOWS(p, q)
#endif
#ifdef WITHOUT_ANSWER_ONE_INCARNATION
#define LANDS(p, q) (p < 2 && q == 2 && VIEW(p) == NEW -> 3 : (KNOWS(p, q) -> q : P))
#else
#define LANDS(p, q) (KNOWS(p, q) -> q : P)
#endif
#define SERVES(p, q) true

inline may_wait(yes) {
  if :: !yes && counted -> by_old_table--; counted = false :: else fi
}
inline on_asking() { skip }
/* Only the rows 1 need the expert that moves. */
inline on_reading() { assert(rows != 1 || holds[p]) }
inline reroute() {
  failed = 0;
  if
  :: rows == 1 ->
     wanted = (view[0] == OLD -> 4 : (follows -> 8 : 2));
     if :: !follows && !counted -> by_old_table++; counted = true :: else fi
  :: rows == 2 -> wanted = (view[0] == OLD -> 6 : 2)
  :: else -> wanted = 2
  fi
}

#include "slots.pml"

proctype thread(byte p; byte rows) provided (!dead[p]) {
  byte q, wanted, left, failed;
  bool counted;
  request();
  returned = returned + (p != 2)
}

proctype survivor(byte p) {
  /* Rank 0 suspects the old process, and rank 1 adopts that. */
  atomic { p == 0 || mask[0] -> view[p] = NONE; mask[p] = true }
  view[p] = NEW;
#ifdef WITHOUT_INCARNATIONS_IN_MASKS
  if :: mask[1 - p] && view[1 - p] == NONE -> view[p] = NONE :: else fi;
#endif
  if
  :: p == 0 ->
     atomic { announced -> follows = true }
#ifndef WITHOUT_ACKNOWLEDGE_WHEN_ANSWERED
     !by_old_table && QUIET(0, 1);
#endif
     acknowledged = true
  :: p == 1 ->
#ifdef WITHOUT_FREE_WHEN_ACKNOWLEDGED
     announced;
#else
     acknowledged;
#endif
     holds[1] = false
  fi
}

proctype newcomer() {
  view[0] == NEW && view[1] == NEW;
#ifdef WITHOUT_ANNOUNCE_WHEN_HELD
  announced = true; holds[3] = true;
#else
  holds[3] = true; announced = true;
#endif
#ifdef NEWCOMER_ASKS
  run thread(3, 5)
#endif
}

init {
  atomic {
    holds[3] = false;
    run answerer(1); run answerer(2); run answerer(3);
    run survivor(0); run survivor(1); run newcomer();
#ifdef NEWCOMER_ASKS
    run thread(2, 4)
#else
    run thread(0, 1); run thread(0, 2)
#endif
  }
  /* The old process ends in time, since it finds itself named. */
  atomic { mask[0] -> dead[2] = true }
}
