/* Two models in each of 2 processes, whose messages travel on separate links and so keep no order between them.
 *
 * The program is: a call of the first model, within which rank 0 asks the second; a change of the second's weights;
 * and a call of the second.
 */
chan first_votes[2] = [1] of { bit };
chan requests = [1] of { byte, byte };  /* the weights that rank 0 expects, and its span in the first model */
chan answers = [1] of { bit };

bool finished;

active proctype asker() {
  requests ! 0, 0; answers ? 1;
  first_votes[1] ! 1; first_votes[0] ? 1;
  requests ! 1, 1; answers ? 1;
  finished = true
}

active proctype answerer() {
  byte expected;
  first_votes[0] ! 1;
  do
#if defined(WITHOUT_THE_WAITERS_SPAN)
  :: requests ? expected, _ -> assert(expected == 0); answers ! 1
#elif !defined(WITHOUT_SERVE_EVERY_MODEL)
  :: requests ? expected, 0 -> assert(expected == 0); answers ! 1
#endif
  :: first_votes[1] ? 1 -> break
  od;
  requests ? expected, _; assert(expected == 1); answers ! 1
}

active proctype hang() {
  timeout -> assert(finished)
}
