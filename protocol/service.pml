/* A service in which two threads of rank 0 share its slots. Rank 2 is lost, and may only have been paused. */
#define P 3
#define SERVICE true

bool lost;      /* rank 0 counts rank 2 as lost */
byte returned;

#define FINISHED (returned == 2)
#define KNOWS(p, q) (p != 0 || q != 2 || !lost)
#define SERVES(p, q) true

inline may_wait(yes) { skip }
inline on_asking() { skip }
inline on_reading() { skip }
/* Rank 1 stands in for rank 2. */
inline reroute() { failed = 0; wanted = (lost -> 2 : (rows == 1 -> 4 : 6)) }

#include "slots.pml"

proctype thread(byte p; byte rows) {
  byte q, wanted, left, failed;
  request();
  returned++
}

init {
  atomic { run answerer(1); run answerer(2); run thread(0, 1); run thread(0, 2) }
  if
  :: dead[2] = true; lost = true
  :: lost = true; dead[2] = true  /* it ends when it finds itself named */
  :: skip
  fi
}
