// Apache's Go push consumer. src/read_job.rs describes its jobs.
package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"log"
	"math"
	"os"
	"reflect"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/rlog"
)

const handlerWait = 5 * time.Millisecond

type job struct {
	mode, nameServer, topic, group string
	messages, millis               int64
	handled                        atomic.Int64
	buckets                        [0x6000]atomic.Uint32
	begin, end                     sync.Once
	first                          chan time.Time
	last                           chan struct{}
}

// current is the job that the open consumer's messages count towards.
var current atomic.Pointer[job]

func main() {
	rlog.SetLogLevel("fatal")
	// Its heap is so small that the default would collect many times a second.
	debug.SetGCPercent(400)
	var open rocketmq.PushConsumer
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		if lines.Text() == "close" {
			check(open.Shutdown())
			open = nil
			fmt.Println("close")
			continue
		}
		j := &job{first: make(chan time.Time, 1), last: make(chan struct{})}
		_, err := fmt.Sscan(lines.Text(), &j.mode, &j.nameServer, &j.topic, &j.group, &j.messages, &j.millis)
		check(err)
		current.Store(j)
		if open == nil {
			open = j.start()
		}
		check(json.NewEncoder(os.Stdout).Encode(j.outcome()))
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// withFilterInPulls sets the one option that is not a default, for which the client has no function.
// Without it a first pull can overtake a heartbeat, and its queue then waits for 3 s.
func withFilterInPulls() consumer.Option {
	set := func(options []reflect.Value) []reflect.Value {
		options[0].Elem().FieldByName("PostSubscriptionWhenPull").SetBool(true)
		return nil
	}
	return reflect.MakeFunc(reflect.TypeFor[consumer.Option](), set).Interface().(consumer.Option)
}

func (j *job) start() rocketmq.PushConsumer {
	c, err := rocketmq.NewPushConsumer(
		consumer.WithGroupName(j.group),
		consumer.WithInstance(j.group),
		withFilterInPulls(),
		consumer.WithNsResolver(primitive.NewPassthroughResolver([]string{j.nameServer})),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset),
		consumer.WithConsumerOrder(j.mode == "drain-by-key"))
	check(err)
	check(c.Subscribe(j.topic, consumer.MessageSelector{},
		func(_ context.Context, batch ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
			for _, message := range batch {
				current.Load().handle(message)
			}
			return consumer.ConsumeSuccess, nil
		}))
	check(c.Start())
	return c
}

func (j *job) handle(message *primitive.MessageExt) {
	j.begin.Do(func() { j.first <- time.Now() })
	latency := int64(0)
	switch j.mode {
	case "drain-by-key":
		time.Sleep(handlerWait)
	case "tail":
		latency = max(time.Now().UnixNano()-int64(binary.BigEndian.Uint64(message.Body)), 0)
	}
	j.buckets[math.Float32bits(float32(latency))>>16].Add(1)
	if j.handled.Add(1) >= j.messages {
		j.end.Do(func() { close(j.last) })
	}
}

func (j *job) outcome() map[string]any {
	started := <-j.first
	select {
	case <-j.last:
	case <-time.After(time.Duration(j.millis) * time.Millisecond):
	}
	nanos := time.Since(started)
	latencies := map[int]uint32{}
	for bucket := range j.buckets {
		if count := j.buckets[bucket].Load(); count > 0 {
			latencies[bucket] = count
		}
	}
	return map[string]any{"nanos": nanos, "failed": 0, "latencies": latencies}
}
