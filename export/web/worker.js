// Runs decoding and inference off the main thread. LiteRT.js needs a classic worker, not a module.

const jobsPromise = import("./jobs.js");

onmessage = async ({ data: { callId, functionName, args } }) => {
  try {
    const jobs = await jobsPromise;
    postMessage({ callId, result: await jobs[functionName](...args) });
  } catch (error) {
    postMessage({ callId, errorMessage: error?.message ?? String(error) });
  }
};
