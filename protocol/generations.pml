/* A service that takes a lost rank back by going through generations. A rule holds unless WITHOUT_<rule> is defined.
 *
 * The last slot has lost its process. One process crashes or is counted as lost while it runs on, or FAULTS do.
 * These switches say what else happens, since all at once is too much to search:
 *   JOIN     a newcomer takes the slot; without this it is in from the start
 *   MOVE     it loads the one expert that moves, and rank 1, which stood in, frees its copy
 *   FICKLE   it gives that expert up again while it is offering it
 *   ANOTHER  rank 1 proposes one more change, at any time
 *   LEAVE    the programs leave the service, at any time
 *   SPLIT    the verdicts disagree, as after several faults, so that survivors may lose each other
 *
 * Sets of ranks are masks. A message is a bit that its readers see when they choose to. Nobody reads from a rank that
 * it counts as lost, so a message that a crash keeps from a peer is one that the peer had not looked at yet.
 * Only the mask that names a rank always reaches it: the network is never cut.
 */
#ifndef P
#define P 3
#endif
#ifndef FAULTS
#define FAULTS 1
#endif
#define G 4  /* generations that exist at one time: the number of one that nobody has is used again */
#define ALL ((1 << P) - 1)
#define ME (1 << p)
#define STAND_IN 2
#define NEWCOMER (1 << (P - 1))
#ifndef CALLERS
#define CALLERS 1  /* the ranks whose calls may outlast a switch */
#endif

/* The change lock is free only in SERVING. */
mtype = { SERVING, MEETING, FIRST_VERDICT, SECOND_VERDICT, LEFT, AT_THE_DOOR, SPONSORED, DEAD };
mtype phase[P] = SERVING;
byte current[P], next[P] = G;
byte lost[P];  /* whom a rank counts as lost in its current generation */
byte holds = STAND_IN, keeps = STAND_IN, resting, has_voted, dead, suspects, faults = FAULTS;
bool loaded, proposed, patient;

/* By generation. A rank that has closed one is `out` there, like one that somebody counts as lost. */
byte members[G], table[G], opened[G], out[G], calling[G], done[G], idle[G], voted[G];
/* By the change that makes a generation. Its voters are the old members. */
byte base[G], proposer[G], voters[G], inside[G], offered[G], ok[G], ok_again[G], failed[G];
bool refused[G];
hidden byte i, mover;

#define NOW current[p]
#define NEW next[p]
#define ANY(test) (test(0) || test(1) || test(2) || test(3))
#define EACH(step) :: d_step { step(0) } :: d_step { step(1) } :: d_step { step(2) } :: d_step { step(3) }
#define OUT(g) (out[g] | dead | ALL & ~members[g])
#define ALL_LIVE(marks, g) ((marks[g] | OUT(g)) == ALL)
#define RETIRING(g) (opened[g] & ME && g != NOW && g != NEW)
#define NAMED(g) (opened[g] & out[g] & ME && g != NEW)
#define RETURNED (phase[p] == LEFT && ALL_LIVE(voted, NOW))
#define VOTER (voters[NEW] & ME)
#define SAID(verdicts) (!(voters[NEW] & ~lost[p] & ~(verdicts)))
#define LACKS_AN_EXPERT (!table[NEW] && table[NOW] & voters[NEW])
#ifdef SPLIT
#define EXCUSED ALL
#else
#define EXCUSED (suspects | dead)
#endif
#ifdef WITHOUT_NUMBERED_VERDICTS
#define CHANGE NOW
#else
#define CHANGE NEW
#endif

inline add(set) { set = set | ME }
inline remove(set) { set = set & ~ME }
inline close(g) { remove(opened[g]); remove(idle[g]); add(out[g]) }
inline mark_done(g) { remove(calling[g]); add(done[g]) }
inline end_change(then) { remove(inside[NEW]); NEW = G; phase[p] = then }

inline take_part(g) {
  phase[p] = MEETING; NEW = g; add(inside[g]); add(offered[g]);
#ifdef WITHOUT_OFFER_WHEN_HELD
  table[g] = table[g] | ME & (keeps | NEWCOMER)
#else
  table[g] = table[g] | ME & keeps
#endif
}

/* Once a rank has left, a proposer would be refused for ever, and its tries would hide a hang. */
#define UNUSED(g) !members[g]
#define MAY_PROPOSE (phase[p] == SERVING && !(voted[NOW] & ~lost[p]) && lost[p] == OUT(NOW) && ANY(UNUSED))
inline propose(guest) {
  i = (UNUSED(0) -> 0 : (UNUSED(1) -> 1 : (UNUSED(2) -> 2 : 3)));
  base[i] = NOW; proposer[i] = ME; voters[i] = ALL & ~lost[p]; members[i] = voters[i] | guest; take_part(i)
}

#ifdef WITHOUT_THE_LOCK
#define AGREES(g) (phase[p] != LEFT && NOW == base[g])
#else
#define AGREES(g) (phase[p] == SERVING && NOW == base[g])
#endif
inline reply(g) {
  members[g] & ~offered[g] & ME && inside[g] & voters[g] && !refused[g] &&
  (voters[g] & ME -> opened[base[g]] & ME && !(NOW == base[g] && lost[p] & proposer[g]) : phase[p] == AT_THE_DOOR) ->
  if :: AGREES(g) || !(voters[g] & ME) -> take_part(g) :: else -> refused[g] = true fi
}

inline discard() {
  close(NEW);
  if
  :: VOTER -> end_change(SERVING)
  :: else -> suspects = suspects | (suspects | dead -> ME : 0); end_change(AT_THE_DOOR)  /* others may have switched */
  fi
}

inline say_failed() { failed[CHANGE] = failed[CHANGE] | VOTER; discard() }

inline switch_over() {
  if
  :: VOTER ->
     assert(!LACKS_AN_EXPERT);
#ifdef WITHOUT_DONE_AFTER_THE_LAST_CALL
     add(done[NOW]);
#endif
     if :: !(ME & CALLERS & ~resting) -> mark_done(NOW) :: else fi
  :: else -> patient = false
  fi;
  NOW = NEW; lost[p] = ALL & ~members[NOW]; add(calling[NOW]); end_change(SERVING)
}

inline end_last_call(g) { RETIRING(g) && calling[g] & ME -> mark_done(g) }

/* A mask arrives before its writer closes, so a rank that is named learns that first. */
#ifdef WITHOUT_LOSSES_KEPT_APART
#define ALSO(g) (opened[g] & ME -> out[g] : 0)
#define GONE (OUT(NOW) | ALSO(0) | ALSO(1) | ALSO(2) | ALSO(3))
#else
#define GONE OUT(NOW)
#endif
inline lose(q) {
  GONE & ~lost[p] & 1 << q && calling[NOW] & ME && !ANY(NAMED) ->
  assert(EXCUSED & 1 << q);
#ifndef WITHOUT_LOST_IN_THE_RETIRING
  for (i : 0 .. G - 1) { if :: RETIRING(i) -> out[i] = out[i] | members[i] & 1 << q :: else fi }
#endif
  lost[p] = lost[p] | 1 << q
}

inline suspect(g) {
  faults && opened[g] & ~ME && ME & ~OUT(g) -> faults--; patient = false; add(suspects); add(out[g])
}

inline stop() { add(dead); phase[p] = DEAD; NOW = 0; NEW = G; lost[p] = 0 }

#ifdef WITHOUT_DONE_MARKS
#define DRAINED(g) (RETIRING(g) && !(calling[g] & ME))
#else
#define DRAINED(g) (RETIRING(g) && !(calling[g] & ME) && ALL_LIVE(done, g) && !NAMED(g))
#endif
#if defined(WITHOUT_FREE_WHEN_RETIRED)
#define NEEDED(g) (table[g] & ME && (g == NOW || g == NEW))
#elif defined(WITHOUT_KEEP_WHAT_IS_OFFERED)
#define NEEDED(g) (table[g] & opened[g] & ME && g != NEW)
#else
#define NEEDED(g) (table[g] & ME && (opened[g] & ME || g == NEW))
#endif

/* After each step, all ranks close and free what they may. That is the worst for rows, and it saves states. */
inline settle() {
  mover = p;
  for (p : 0 .. P - 1) {
    for (i : 0 .. G - 1) { if :: DRAINED(i) -> close(i) :: else fi }
    if :: holds & ~keeps & ME && !ANY(NEEDED) -> remove(holds) :: else fi;
    assert(!(RETURNED && !(out[NOW] & ME) && calling[NOW] & ~resting & ~OUT(NOW)))
  }
  p = mover;
  holds = holds & ~dead; keeps = keeps & ~dead; resting = resting & ~dead; suspects = suspects & ~dead;
  for (i : 0 .. G - 1) {
    /* States that differ only in what nobody reads again become one. */
    opened[i] = opened[i] & ~dead; inside[i] = inside[i] & ~dead; calling[i] = calling[i] & ~dead;
    out[i] = out[i] & ~dead; done[i] = done[i] & ~dead; idle[i] = idle[i] & ~dead; voted[i] = voted[i] & ~dead;
    if
    :: !inside[i] ->
       base[i] = 0; proposer[i] = 0; voters[i] = 0; offered[i] = 0; refused[i] = false;
#ifndef WITHOUT_NUMBERED_VERDICTS
       ok[i] = 0; ok_again[i] = 0; failed[i] = 0
#endif
    :: else
    fi;
    if
    :: !(inside[i] | opened[i]) -> members[i] = 0; table[i] = 0; out[i] = 0; done[i] = 0; idle[i] = 0; voted[i] = 0
    /* While a live rank may have a call here, its rows may reach any member at any moment. */
    :: calling[i] & ~resting & ~out[i] ->
       assert(!(members[i] & ~(opened[i] | inside[i] | EXCUSED)));
       assert(!(table[i] & opened[i] & ~holds))
    :: else
    fi
  }
  i = 0  /* a d_step cannot end with a loop */
}

proctype rank(byte p) {
  do
  :: atomic {
       if
#ifdef JOIN
       :: d_step {
            phase[P - 1] == AT_THE_DOOR && p == (dead & 1) && lost[p] & NEWCOMER && MAY_PROPOSE -> propose(NEWCOMER)
          }
       :: d_step { phase[p] == SPONSORED && (calling[NEW] | done[NEW]) & proposer[NEW] -> switch_over() }
       :: d_step { phase[p] == SPONSORED && OUT(NEW) & proposer[NEW] -> discard() }
       :: d_step {
            phase[p] == AT_THE_DOOR && (suspects | dead || !patient && (phase[0] == LEFT || phase[1] == LEFT)) -> stop()
          }
#endif
#ifdef MOVE
       :: d_step { ME == NEWCOMER && !loaded && phase[p] == SERVING -> loaded = true; add(holds); add(keeps) }
       :: d_step { keeps & ME & STAND_IN && phase[p] == SERVING && table[NOW] & NEWCOMER & ~lost[p] -> remove(keeps) }
       :: d_step { (keeps ^ table[NOW]) & ME && MAY_PROPOSE -> propose(0) }
#endif
#ifdef FICKLE
       :: d_step { keeps & ME & NEWCOMER & ~table[NOW] && phase[p] == MEETING -> remove(keeps) }
#endif
#ifdef ANOTHER
       :: d_step { p == 1 && !proposed && MAY_PROPOSE -> proposed = true; propose(0) }
#endif
       EACH(reply)
#ifdef WITHOUT_CALLING_OFF
       :: d_step { phase[p] == MEETING && refused[NEW] && proposer[NEW] == ME -> discard() }
#else
       :: d_step { phase[p] == MEETING && refused[NEW] -> discard() }
#endif

       :: d_step {
            phase[p] == MEETING && offered[NEW] == members[NEW] -> add(opened[NEW]);
#ifndef WITHOUT_IDLE_AGAIN
            idle[NEW] = idle[NEW] | resting & ME;
#endif
            if
#ifdef WITHOUT_THE_SPONSORS_WORD
            :: !VOTER -> switch_over()
#else
            :: !VOTER -> phase[p] = SPONSORED
#endif
#ifndef WITHOUT_A_HOLDER_FOR_EACH_EXPERT
            :: VOTER && LACKS_AN_EXPERT -> keeps = keeps | table[NOW] & ME; say_failed()
#endif
#ifdef WITHOUT_VERDICTS
            :: else -> switch_over()
#else
            :: else -> add(ok[CHANGE]); remove(ok_again[CHANGE]); remove(failed[CHANGE]); phase[p] = FIRST_VERDICT
#endif
            fi
          }
       /* A fault may fail the meeting on any rank, also on one that was paused until its deadline had passed. */
       :: d_step {
            phase[p] == MEETING &&
            (members[NEW] & dead || out[NEW] && !refused[NEW] || VOTER && voters[NEW] & out[NOW]) ->
#ifdef WITHOUT_GIVE_UP_AT_ONCE
#define HEARD SAID(ok[NEW] | failed[NEW])
            if :: VOTER -> add(failed[NEW]); phase[p] = FIRST_VERDICT :: else -> discard() fi
#else
#define HEARD true
            say_failed()
#endif
          }

       /* A rank that hears of a failure passes it on as its second verdict. */
       :: d_step { phase[p] == FIRST_VERDICT && failed[CHANGE] & ~lost[p] && HEARD -> say_failed() }
#if defined(WITHOUT_THE_SECOND_VERDICT) || defined(SPLIT)
       :: d_step { phase[p] == FIRST_VERDICT && SAID(ok[CHANGE]) -> switch_over() }
#else
       :: d_step { phase[p] == FIRST_VERDICT && SAID(ok[CHANGE]) -> add(ok_again[CHANGE]); phase[p] = SECOND_VERDICT }
       :: d_step { phase[p] == SECOND_VERDICT && failed[CHANGE] & ~lost[p] -> discard() }
       :: d_step { phase[p] == SECOND_VERDICT && SAID(ok_again[CHANGE]) -> switch_over() }
#endif
       EACH(end_last_call)

#ifdef LEAVE
       /* A patient rank 0 stays until the newcomer is in, so that to keep it out for ever is a hang. */
       :: d_step {
            calling[NOW] & ~resting & ME && !(p == 0 && patient) -> add(resting); add(idle[NOW]);
#ifndef WITHOUT_IDLE_IN_THE_HALF_MADE
            if :: NEW < G && opened[NEW] & ME -> add(idle[NEW]) :: else fi
#endif
          }
#if defined(WITHOUT_LEAVE_UNDER_THE_LOCK)
       :: d_step { resting & ~has_voted & ME && ALL_LIVE(idle, NOW) -> add(voted[NOW]); add(has_voted) }
       :: d_step { phase[p] == SERVING && has_voted & ME -> phase[p] = LEFT }
#elif defined(WITHOUT_STAY_WHILE_IDLE)
       :: d_step { phase[p] == SERVING && resting & ME -> phase[p] = LEFT; add(voted[NOW]) }
#else
       :: d_step { phase[p] == SERVING && resting & ME && ALL_LIVE(idle, NOW) -> phase[p] = LEFT; add(voted[NOW]) }
#endif
#endif

       EACH(lose)
       EACH(suspect)
       :: d_step { ANY(NAMED) -> stop() }
       :: d_step { faults && ME & ~dead -> faults--; patient = false; stop() }
       fi;
       d_step { settle() }
     }
  od
}

/* The paused predecessor wakes up, and sets its slot's marks as if it were still a member. */
#ifdef WITHOUT_FRESH_HEAPS
#define KNOWN current[0]
#else
#define KNOWN 0
#endif
proctype predecessor() {
  byte p = P - 1;
  d_step {
    opened[KNOWN] && (KNOWN || !(members[0] & ME)) -> add(done[KNOWN]); add(idle[KNOWN]); add(voted[KNOWN])
  }
}

init {
  byte p, g = G;
  atomic {
#ifdef JOIN
    members[0] = ALL & ~NEWCOMER; phase[P - 1] = AT_THE_DOOR;
#else
    members[0] = ALL;
#endif
#if defined(JOIN) && defined(LEAVE)
    if :: patient = true :: skip fi;
#endif
    opened[0] = members[0]; calling[0] = members[0]; table[0] = STAND_IN;
    for (p : 0 .. P - 1) { lost[p] = (members[0] & ME -> ALL & ~members[0] : 0); run rank(p) }
#if defined(JOIN) && defined(LEAVE)
    run predecessor()
#endif
  }
  faults = 0;  /* none need come, so none can end a hang */
  /* When nothing can move, all that live are in one generation, have closed the others, and wait for nothing. */
  atomic {
    timeout ->
    for (p : 0 .. P - 1) {
      if
      :: dead & ME
      :: else ->
         g = (g == G -> NOW : g); assert(NOW == g && !ANY(RETIRING));
#ifdef LEAVE
         assert(RETURNED)
#else
         assert(phase[p] == SERVING && !(holds & ~keeps & ME))
#endif
      fi
    }
  }
}
