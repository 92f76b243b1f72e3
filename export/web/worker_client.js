// Calls the functions of jobs.js in the worker.

const worker = new Worker("worker.js");
const pendingCalls = new Map();
const workerFailure = Promise.withResolvers();
let nextCallId = 0;

worker.onerror = () => workerFailure.reject(new Error("a file is missing"));
worker.onmessage = ({ data: { callId, result, errorMessage } }) => {
  const { resolve, reject } = pendingCalls.get(callId);
  pendingCalls.delete(callId);
  if (errorMessage === undefined) resolve(result);
  else reject(new Error(errorMessage));
};

/**
 * Runs a job in the worker.
 *
 * @param {string} functionName A function that jobs.js exports.
 * @param {...any} args Its arguments, which are copied to the worker.
 * @returns {Promise<any>} Its result.
 */
export function runJob(functionName, ...args) {
  const callId = nextCallId++;
  const call = Promise.withResolvers();
  pendingCalls.set(callId, call);
  worker.postMessage({ callId, functionName, args });
  return Promise.race([call.promise, workerFailure.promise]);
}
