// One virtual user and one connection for each stream. `run_k6` runs this.
import exec from "k6/execution";
import { Counter, Trend } from "k6/metrics";
import { Client, Stream } from "k6/net/grpc";
import { sleep } from "k6";

// Each user keeps its own copy of the audio: a SharedArray would parse a chunk at every use.
const job = JSON.parse(open(__ENV.JOB));
const client = new Client();
client.load([job.protos], "translation.proto");

const lateness = new Trend("lateness");
const sentences = new Counter("sentences");
const completed = new Counter("completed");
const chunks = new Counter("chunks");

export const options = {
  summaryTrendStats: ["p(99)"],
  scenarios: {
    streams: {
      executor: "per-vu-iterations",
      vus: job.streams,
      iterations: 1,
      maxDuration: `${job.limit_s}s`,
    },
  },
};

export function setup() {
  console.log("started");
}

export default function () {
  const index = exec.vu.idInTest - 1;
  sleep((index * job.ramp_ms) / job.streams / 1000);
  client.connect(job.address, { plaintext: true });
  const stream = new Stream(client, "hibiki.translate.TranslationService/TranslateStream", {
    timeout: `${job.limit_s}s`,
  });
  let sent = 0;
  let failed = false;
  stream.on("data", (response) => {
    if (response.sentence) sentences.add(1);
  });
  stream.on("error", () => {
    failed = true;
  });
  stream.on("end", () => {
    chunks.add(sent);
    if (!failed) completed.add(1);
    client.close();
  });

  stream.write({ config: { srcLang: "en", tgtLang: "de" } });
  const startTime = Date.now();
  const getScheduledTime = () => startTime + (sent + 1) * job.chunk_ms;
  function sendChunk() {
    lateness.add(Math.max(Date.now() - getScheduledTime(), 0));
    const pcm = job.chunks[(index + sent) % job.chunks.length];
    const start = sent * job.chunk_ms;
    stream.write({ audioChunk: { pcm, ptsStartMs: start, ptsEndMs: start + job.chunk_ms } });
    sent += 1;
    if (sent < job.chunks_per_stream) {
      setTimeout(sendChunk, getScheduledTime() - Date.now());
    } else {
      stream.write({ control: { end: true } });
      stream.end();
    }
  }
  setTimeout(sendChunk, job.chunk_ms);
}

export function teardown() {
  console.log("finished");
}

export function handleSummary({ metrics }) {
  const getCount = (name) => (metrics[name] ? metrics[name].values.count : 0);
  const summary = {
    chunks: getCount("chunks"),
    sentences: getCount("sentences"),
    completed: getCount("completed"),
    p99_lateness_ms: metrics.lateness ? metrics.lateness.values["p(99)"] : null,
  };
  return { stdout: `${JSON.stringify(summary)}\n` };
}
