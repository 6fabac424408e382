/* Requests and answers, for calls.pml and service.pml. A rule holds unless WITHOUT_<rule> is defined.
 *
 * The includer defines these, for ranks p and q:
 *   KNOWS(p, q)   p counts q as a live member
 *   SERVES(p, q)  p may answer q's request now
 *   P, SERVICE, FINISHED, may_wait(yes), on_asking(), on_reading(), reroute()
 * Writes from one rank to another keep their order. Values stand for rows: an answer must echo its question.
 */
#define AT(p, q) ((p) * P + (q))  /* the slot into which p writes at q */
#define BIT(q) (1 << (q))
#define REFUSED 255

byte question[P * P], asked[P * P], answer[P * P], answered[P * P];  /* in the heaps */
byte sent[P * P], taken[P * P], held[P];                             /* each rank's own */
bool dead[P], computing[P];
byte interrupts = 1, refusals = 1;

#define QUIET(p, q) (!KNOWS(p, q) || answered[AT(q, p)] == sent[AT(p, q)])

#ifdef WITHOUT_WAIT_FOR_THE_ANSWER
#define UNUSED(p, q) true
#else
#define UNUSED(p, q) QUIET(p, q)
#endif
#ifdef WITHOUT_HOLD_THE_SLOT
#define FREE(p, q) UNUSED(p, q)
#else
#define FREE(p, q) (UNUSED(p, q) && !(held[p] & BIT(q)))
#endif
#define EACH(test, set) ((!((set) & 1) || test(p, 0)) && (!((set) & 2) || test(p, 1)) && (!((set) & 4) || test(p, 2)))

/* One chunk of a served layer, whose rows are `rows`. It needs the ranks in `wanted`, and may be interrupted. */
inline request() {
  do
  :: atomic {
       reroute(); may_wait(true);
       EACH(FREE, wanted) -> held[p] = held[p] | wanted; left = wanted
     }
     do
     :: atomic {
          left -> q = (left & 1 -> 0 : (left & 2 -> 1 : 2)); left = left & ~BIT(q); on_asking();
#ifdef WITHOUT_ROWS_BEFORE_THE_SIGNAL
          sent[AT(p, q)]++; asked[AT(p, q)] = sent[AT(p, q)]
        }
        question[AT(p, q)] = rows
#else
          if :: KNOWS(p, q) -> question[AT(p, q)] = rows :: else fi
        }
        atomic { sent[AT(p, q)]++; if :: KNOWS(p, q) -> asked[AT(p, q)] = sent[AT(p, q)] :: else fi; q = 0 }
#endif
     :: else -> break
     od;
     if
     :: atomic { p == 0 && interrupts -> interrupts--; held[p] = held[p] & ~wanted; break }
     :: (!computing[p] || SERVICE) && EACH(QUIET, wanted)
     fi;
     /* The answers are read in a step of their own, so another thread could come between. */
     atomic {
       for (q : 0 .. P - 1) {
         if
         :: wanted & BIT(q) && (!KNOWS(p, q) || answer[AT(q, p)] == REFUSED) -> failed = failed | BIT(q)
         :: wanted & BIT(q) && KNOWS(p, q) && answer[AT(q, p)] != REFUSED -> assert(answer[AT(q, p)] == rows)
         :: else
         fi
       }
       q = 0; held[p] = held[p] & ~wanted;
#ifdef WITHOUT_SEND_AGAIN
       assert(!failed);  /* the sum would lack a part */
#endif
       if :: !failed -> break :: else fi
     }
  od;
  atomic { may_wait(false); wanted = 0; failed = 0; rows = 0 }
}

#define ASKS(p, q) (q != p && KNOWS(p, q) && asked[AT(q, p)] > taken[AT(p, q)] && SERVES(p, q))

proctype answerer(byte p) provided (!dead[p]) {
  byte q, rows, number;
  do
  :: atomic {
       if :: ASKS(p, 0) -> q = 0 :: ASKS(p, 1) -> q = 1 :: ASKS(p, 2) -> q = 2 fi;
       computing[p] = true; number = asked[AT(q, p)]; rows = question[AT(q, p)]; on_reading();
#ifdef WITHOUT_TAKEN_ONCE_ANSWERED
       taken[AT(p, q)] = number
#endif
     }
     if
     :: atomic { !SERVICE && p == 0 && interrupts -> interrupts--; computing[p] = false; q = 0; rows = 0; number = 0 }
     :: atomic {
          assert(!KNOWS(p, q) || rows == question[AT(q, p)]);  /* they were not overwritten meanwhile */
          if :: p == 1 && refusals -> refusals--; rows = REFUSED :: skip fi;
          if :: KNOWS(p, q) -> answer[AT(p, q)] = rows :: else fi
        }
        atomic {
          if :: KNOWS(p, q) -> answered[AT(p, q)] = number :: else fi;
          taken[AT(p, q)] = number; computing[p] = false; q = 0; rows = 0; number = 0
        }
     fi
  od
}

/* When nothing can move, every live rank must have done its work. */
active proctype hang() {
  interrupts = 0;  /* none need come, so none can end a hang */
  timeout -> assert(FINISHED)
}
