// The stream from the gateway. The page asks for each frame, so it never has a backlog, and it knows each frame's age.

const FRESH_MS = 3000;
const GIVE_UP_MS = 10000;
const RETRY_MS = [250, 500, 1000, 2000, 3000];
const TRY_AGAIN_LATER = 1013;

export class Connection {
  /** Why the gateway turned us away, if it did. */
  refusal = null;
  /** When the newest frame was asked for. It was made later than that. */
  stamp = null;
  #socket = null;
  #flowing = false;
  #heard = 0;
  #failures = 0;
  #want = {};
  #reminded = false;
  #onFrame;
  #onChange;

  /** `onFrame(frame, first)`: the first frame of a connection starts from nothing. */
  constructor(onFrame, onChange) {
    this.#onFrame = onFrame;
    this.#onChange = onChange;
    this.#dial();
    setInterval(() => this.#watch(), 250);
  }

  /** By the wall clock, because the steady one stands still while a laptop sleeps. */
  get fresh() {
    return this.#flowing && Math.abs(Date.now() - this.stamp) < FRESH_MS;
  }

  get starting() {
    return this.stamp === null && this.#failures === 0 && Date.now() - this.#heard < FRESH_MS;
  }

  /** Names the market and the panel that frames should carry. */
  want(want) {
    if (want.market === this.#want.market && want.panel === this.#want.panel) return;
    this.#want = want;
    // Once between frames is enough, however fast a held key walks through the markets.
    if (this.#flowing && !this.#reminded) this.#ask();
    this.#reminded = true;
  }

  #dial() {
    const url = new URL("stream", location.href);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = (this.#socket = new WebSocket(url));
    this.#heard = Date.now();
    socket.onopen = () => this.#ask();
    socket.onmessage = (message) => this.#receive(JSON.parse(message.data));
    socket.onclose = (close) => this.#drop(close.code === TRY_AGAIN_LATER ? close.reason : null);
  }

  #ask() {
    this.#socket.send(JSON.stringify({ stamp: Date.now(), ...this.#want }));
  }

  #receive(frame) {
    this.#onFrame(frame, !this.#flowing);
    this.stamp = frame.stamp;
    this.refusal = null;
    this.#flowing = true;
    this.#reminded = false;
    this.#failures = 0;
    this.#heard = Date.now();
    this.#ask();
    this.#onChange();
  }

  #drop(refusal) {
    const socket = this.#socket;
    socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close();
    this.#socket = null;
    this.#flowing = false;
    this.refusal = refusal;
    setTimeout(() => this.#dial(), RETRY_MS[Math.min(this.#failures++, RETRY_MS.length - 1)]);
    this.#onChange();
  }

  #watch() {
    if (this.#socket && Math.abs(Date.now() - this.#heard) > GIVE_UP_MS) this.#drop(null);
    else if (!this.fresh) this.#onChange();
  }
}
